"""The four registries. Each line maps a name to the `module:attribute` of its entry."""

import pkgutil

from metajax.registry.entries import BackboneEntry, DatasetEntry, MethodEntry, NetworkEntry


def _import_entries[T](entry_class: type[T], paths: dict[str, str]) -> dict[str, T]:
    entries = {name: pkgutil.resolve_name(path) for name, path in paths.items()}
    for name, entry in entries.items():
        if not isinstance(entry, entry_class):
            raise TypeError(f"Expected a {entry_class.__name__} at {paths[name]}; got {entry!r}.")
    return entries


METHODS: dict[str, MethodEntry] = _import_entries(
    MethodEntry,
    {
        "maml": "metajax.registry.gradient_methods:MAML",
        "fomaml": "metajax.registry.gradient_methods:FOMAML",
        "reptile": "metajax.registry.gradient_methods:REPTILE",
        "protonet": "metajax.registry.head_methods:PROTONET",
        "r2d2": "metajax.registry.head_methods:R2D2",
        "metaoptnet": "metajax.registry.head_methods:METAOPTNET",
        "pretrain": "metajax.registry.gradient_methods:PRETRAIN",
        "anil": "metajax.registry.gradient_methods:ANIL",
        "metasgd": "metajax.registry.gradient_methods:METASGD",
        "maml++": "metajax.registry.gradient_methods:MAML_PLUS_PLUS",
        "imaml": "metajax.registry.gradient_methods:IMAML",
    },
)
NETWORKS: dict[str, NetworkEntry] = _import_entries(
    NetworkEntry,
    {
        "conv4": "metajax.registry.networks:CONV4",
        "strided": "metajax.registry.networks:STRIDED",
        "pyramid": "metajax.registry.networks:PYRAMID",
        "wide": "metajax.registry.networks:WIDE",
        "resnet12": "metajax.registry.networks:RESNET12",
        "mlp": "metajax.registry.networks:MLP",
        "none": "metajax.registry.networks:IDENTITY",
        "maml-conv4": "metajax.registry.networks:MAML_CONV4",
        "maml-strided": "metajax.registry.networks:MAML_STRIDED",
        "maml-mlp": "metajax.registry.networks:MAML_MLP",
        "reptile-conv4": "metajax.registry.networks:REPTILE_CONV4",
    },
)
DATASETS: dict[str, DatasetEntry] = _import_entries(
    DatasetEntry,
    {
        "omniglot": "metajax.registry.datasets:OMNIGLOT",
        "glyphs": "metajax.registry.datasets:GLYPHS",
        "cifar_fs": "metajax.registry.datasets:CIFAR_FS",
        "mini_imagenet": "metajax.registry.datasets:MINI_IMAGENET",
        "sinusoid": "metajax.registry.datasets:SINUSOID",
        "images": "metajax.registry.user_images:USER_IMAGES",
    },
)
BACKBONES: dict[str, BackboneEntry] = _import_entries(
    BackboneEntry,
    {
        "dinov2": "metajax.registry.backbones:DINOV2",
    },
)
