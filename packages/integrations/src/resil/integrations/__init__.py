"""The adapters of Lightning and transformers. Their public names are in `resil.signals`."""
