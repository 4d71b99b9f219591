"""Translate files saved by transformers 5 into what version 4 reads.

Version 4 ignores a setting that it does not know, and PyTorch and the export then agree on a wrong
model. So each one is translated here, or refused by name.
"""
