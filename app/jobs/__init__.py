"""What `score` and `batch` share: a job reads records, and writes one result for each in the same order.

`source` reads the records, `formats` turns results into bytes, `output` keeps the file that a job can go on with after
it was stopped, and `run` drives them. `scores` and `completions` are the two kinds of job.
"""
