"""Settings, cassette modes, plugins, and the state of one run."""
