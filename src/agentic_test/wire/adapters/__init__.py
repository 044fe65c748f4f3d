"""One module for each HTTP library, which turns that library's requests into a `Call`.

An adapter has a function `patches(module)`, and is listed in `wire.patch_table`. It is imported
only after its library is. An adapter may use its library's private attributes, because the
libraries offer no public way to intercept every client.
"""
