"""What `train.py` calls around the model: reading flags, setting up, stepping and reporting."""
