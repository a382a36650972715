"""The encoder and decoder, their use on images, and their files."""
