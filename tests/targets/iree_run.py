"""Execute an MLIR module with IREE. It gets its own process, since a fault there is fatal."""

import pickle
import subprocess
import sys


def execute(module, input_type, calls):
    """The results of `main` for each list of NumPy arrays in `calls`."""
    text = module.operation.get_asm(
        print_generic_op_form=True
    )  # the custom form differs by release
    job = pickle.dumps((text, input_type, calls))
    done = subprocess.run([sys.executable, __file__], input=job, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return pickle.loads(done.stdout)


def main():
    import iree.compiler
    import iree.runtime

    text, input_type, calls = pickle.load(sys.stdin.buffer)
    program = iree.compiler.compile_str(
        text,
        target_backends=["llvm-cpu"],
        input_type=input_type,
        extra_args=["--iree-llvmcpu-target-cpu=host"],
    )
    module = iree.runtime.load_vm_flatbuffer(program, driver="local-sync")
    results = [module.main(*arrays) for arrays in calls]
    results = [r if isinstance(r, tuple | list) else [r] for r in results]
    pickle.dump([[x.to_host().copy() for x in r] for r in results], sys.stdout.buffer)


if __name__ == "__main__":
    main()
