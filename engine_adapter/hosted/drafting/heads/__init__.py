"""Draft heads: small networks that guess from the model's own hidden states."""
