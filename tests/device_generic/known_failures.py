"""The tests that fail, and why. Each reason has patterns for their names, with spaces between."""

import fnmatch

DO_NOT_APPLY = {
    "it takes any device but CUDA for the CPU": (
        "test_grad_scaler_deprecated_warning_* test_grad_scaling_state_dict_* "
        "test_tensor_storage_type_*"
    ),
    "it wants a bad index raised at the call, as only Debug mode does, and excuses CUDA": (
        "test_advancedindex_tpu_* test_trivial_fancy_out_of_bounds_* test_masked_scatter_tpu_* "
        "test_embedding_bag_out_of_bounds_idx_*"
    ),
    "it converts a float that no integer holds, as the CPU does it; CUDA is excused": (
        "test_float_to_int_conversion_finite_*"
    ),
    "it looks inside PyTorch's copy-on-write storages, and here every clone is lazy without them": (
        "test_lazy_clone_* test_parallel_cow_materialize_error_*"
    ),
}

KNOWN_FAILURES = {
    "it searches boundaries that are not sorted, for which the result is undefined": (
        "test_bucketization_tpu"
    ),
    "unique with a dim puts NaN last, where the CPU's order follows the steps of its sort": (
        "test_unique_dim_tpu"
    ),
    "an error in the data is raised at the next read, unless the mode is Debug": (
        "test_normal_std_error_tpu"
    ),
    "max_pool3d with no batch gives a contiguous result, where the CPU keeps the channels last": (
        "test_max_pool3d_ndhwc_*"
    ),
    "a call warns once of its byte masks, and the CPU once for each": "test_multiple_byte_mask_tpu",
    "the same error or warning has other words": (
        "test_arange_tpu test_boolean_assignment_value_mismatch_tpu test_shift_mem_overlap_tpu"
    ),
}


def find_reason(table: dict[str, str], name: str) -> str | None:
    for reason, patterns in table.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None
