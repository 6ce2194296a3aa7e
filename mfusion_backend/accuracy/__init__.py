"""`check_accuracy=True`: runs each kernel beside the reference, and reproduces one that differs."""
