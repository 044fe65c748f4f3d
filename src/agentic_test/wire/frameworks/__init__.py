"""Hook each framework's dispatch of tools, so that a tool is found by the name that the model uses.

Each module has a `patches(module)` function, as the adapters do, and is listed in `patch_table`.
"""
