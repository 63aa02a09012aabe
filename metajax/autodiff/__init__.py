"""The program transformations that make the inner loop cheap to differentiate."""
