"""What torch.save writes, read and edited without torch, and without importing or running anything of the file's."""
