"""Runs PyTorch's op_db, module_db and optim_db on the device and compares with the CPU."""
