"""What `vramp.torch.resident()` changes in other libraries' loaders."""
