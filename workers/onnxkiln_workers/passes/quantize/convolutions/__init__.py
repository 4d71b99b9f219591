"""Static int8 for convolutions, with values that stay in 8 bits from one to the next."""
