import subprocess

import pytest

from tools import layers


def faults_of(folder, files):
    for name, headers in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f'#include "{header}"\n' for header in headers))
    return list(layers.include_faults(folder))


def test_includes_that_point_down_pass(tmp_path):
    assert faults_of(tmp_path, {"ir/a.c": ["ir/a.h", "ir/b.h", "base/c.h", "torchtpu.h"]}) == []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"ir/a.c": ["ops/b.h"]}, "ir/a.c may not include ops/b.h"),
        ({"engine/policy/a.c": ["runtime/runtime.h"]}, "may not include runtime/"),
        ({"ir/a.c": ["ir/b.h"], "ir/b.c": ["ir/a.h"]}, "in a cycle: ir/"),
        ({"other/a.c": []}, "is in no layer"),
    ],
)
def test_each_kind_of_fault_is_found(tmp_path, files, words):
    (fault,) = faults_of(tmp_path, files)
    assert words in fault


def test_every_kind_of_variable_is_counted_and_no_constant(tmp_path):
    source = """
        int plain = 1;
        _Thread_local int own;
        const char *const table[] = {"constant"};
        int count(void) { static int hidden; return ++hidden; }
    """
    command = ["cc", "-fPIC", "-xc", "-c", "-", "-o", tmp_path / "a.o"]
    subprocess.run(command, input=source, text=True, check=True)
    names = [name.partition(".")[0] for name in layers.variables_in([tmp_path / "a.o"])]
    assert names == ["hidden", "own", "plain"]
