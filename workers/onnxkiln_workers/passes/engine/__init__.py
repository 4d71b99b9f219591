"""Give a finished decoder the form in which a generation engine drives it.

The engine feeds ids and a mask, pads a batch on the right, appends each later token after the
padding, and expects every row to come out as it would alone. This changes the graph's inputs and
outputs, so it is no pass.

`decoder` says what such a call looks like, `formulas` what a mask or a rotary table then comes to,
`shared_cache` and `packing` replace the attention, `padding` fits the inputs and the logits, and
`rewrite` joins them.
"""
