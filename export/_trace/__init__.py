"""From a program to jaxprs, a manifest and JAX's own answers."""
