"""The PyTorch stack that Temper is measured against."""
