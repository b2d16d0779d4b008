"""A run imports only the features that it uses."""

import re

import pytest

from tests.support import flags, run_python, small_job

UNUSED = (
    "emulation",
    "families.",
    "formats.chat",
    "formats.hugging_face.weights",
    "formats.prepare",
    "fp8.fused",
    "fp8.output",
    "fp8.te_",
    "tools",
)


@pytest.mark.slow
def test_a_plain_run_imports_no_feature_that_it_does_not_use(tmp_path):
    (tmp_path / "listing.py").write_text(
        "import runpy, sys\nrunpy.run_path('train.py', run_name='__main__')\nprint(*sys.modules)"
    )
    done = run_python(tmp_path / "listing.py", *flags(small_job(tmp_path, {})))
    assert done.returncode == 0, done.stderr[-2000:]
    imported = set(re.findall(r"torchtitan_like\.([\w.]+)", done.stdout))
    assert "runtime.step" in imported
    assert [name for name in imported if name.startswith(UNUSED)] == []
