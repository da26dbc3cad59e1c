"""The only code that names a private part of torch, torchft or torchtitan."""
