"""Remove credentials and private text before anything is stored or shown."""
