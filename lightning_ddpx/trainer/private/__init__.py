"""Every use of a private name of Lightning. tests/test_private_names.py pins each."""
