"""All that this package knows about model providers. Each provider has a folder.

In a folder, `provider.py` holds the facts about the service: its hosts, variables and failures.
Each other module is a dialect: it recognises, reads and writes one API. `providers` and `built_in`
list them, and the rest of the package asks `providers` and `routing`.
"""
