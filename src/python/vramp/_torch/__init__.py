"""What vramp.torch is made of."""
