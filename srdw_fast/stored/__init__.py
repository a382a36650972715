"""Every byte layout that the library writes, with its version and its validation. docs/formats.md describes them.

The plain types that the layouts hold are here too; what is done with them is in the layers above. Three layouts need
torch, and lie beside their users: `srdw.samples.key_samples`, the note in `srdw.core.compensation`, and
`hidden.codec.storage`. This file imports nothing, since `magic` and `key_file` serve the layers below the others.
"""
