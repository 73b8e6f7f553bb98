"""Every use of a framework's private API. tests/private_api guards each one."""
