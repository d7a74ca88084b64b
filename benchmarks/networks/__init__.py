"""Whole networks: tridnn beside `torch.compile`, and int8 beside float."""
