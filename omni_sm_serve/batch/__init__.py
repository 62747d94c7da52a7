"""`omni-sm-serve batch`: a file of requests, sent from this machine, with the results in a folder."""
