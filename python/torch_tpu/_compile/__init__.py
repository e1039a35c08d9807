"""The "tpu" back end of torch.compile. Its modules import Dynamo, so they load on first use."""
