"""From FX graphs of ATen ops to the IR."""
