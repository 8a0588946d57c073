import shutil

from deployment_files import run
from installations import assert_works
from roots import clone


def test_a_clone_builds_and_installs_and_is_then_not_needed(scratch):
    checkout = scratch / "a checkout"
    clone(checkout)
    assert run(checkout / "scripts/run", "--version", cwd="/").startswith("fp8serve ")
    run("cmake", "--install", checkout / "build", "--prefix", scratch / "installed")
    has_cuda = (checkout / "build/libfp8serve_cuda.so").exists()
    shutil.rmtree(checkout)
    assert_works(scratch / "installed", has_cuda)
