"""What runs inside a worker process. Nothing here imports torch, which takes seconds."""
