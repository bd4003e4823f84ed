"""The default method: Newton steps on an augmented Lagrangian, over a working set of variables.

Its vectors are on the host. A stays where it is, on a card or on Dask's workers, behind
`columns.Columns`. `solver.py` has the outer loop, `lagrangian.py` the step, and `certificate.py`
the proof on which a success rests. `denoising.py` is a short cut for images and graphs.
"""
