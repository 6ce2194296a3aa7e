import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch_mlir") else ["test_*.py"]
