"""Messages between the ranks of a torch.distributed job."""
