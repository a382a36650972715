"""Every byte layout that the library writes, with its version and validation. See docs/reference/formats.md.

The plain types that the layouts hold are here too; what is done with them is in the layers above. Two layouts lie
beside their only users: the note in `srdw.core.compensation`, and the model file in `hidden.codec.storage`.
This file imports nothing, since `magic` and `key_file` serve layers that lie below the rest of this package.
"""
