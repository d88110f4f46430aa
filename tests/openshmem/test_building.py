import re
import signal
from itertools import product

import pytest
from installed import PROGRAMS, Installed, run

# The specification's tables, apart from the header's own lists.
BITWISE = "uint ulong ulonglong int32 int64 uint32 uint64"
AMO = f"{BITWISE} int long longlong size ptrdiff"
UNSIGNED_AND_SIZED = f"{BITWISE} uchar ushort int8 int16 uint8 uint16 size"
RMA = f"{UNSIGNED_AND_SIZED} {AMO} char schar short float double longdouble"
BITS = "8 16 32 64 128"
COPIES = "broadcast collect fcollect alltoall alltoalls"
CTX = "shmem_ shmem_ctx_"

# Each row stands for every way to take one word from each column. A dash is the empty word.
SPECIFIED = [
    (CTX, RMA, "_put _get _put_nbi _get_nbi _p _g _iput _iget _put_signal _put_signal_nbi"),
    (CTX, "put get", f"mem {BITS}", "- _nbi"),
    (CTX, "put", f"mem {BITS}", "_signal _signal_nbi"),
    (CTX, "iput iget", BITS),
    (CTX, AMO, "_atomic_", "inc add"),
    (CTX, AMO, "_atomic_", "fetch_inc fetch_add compare_swap", "- _nbi"),
    (CTX, f"{AMO} float double", "_atomic_", "set fetch swap fetch_nbi swap_nbi"),
    (CTX, BITWISE, "_atomic_ _atomic_fetch_", "and or xor"),
    (CTX, BITWISE, "_atomic_fetch_", "and or xor", "_nbi"),
    (CTX, "fence quiet"),
    ("shmem_", AMO, "_wait_until _test", "_all _any _some", "- _vector"),
    ("shmem_", f"{AMO} short ushort", "_wait_until _test _wait"),
    ("shmem_", RMA, "_", COPIES),
    ("shmem_", COPIES, "mem 32 64"),
    ("shmem_", UNSIGNED_AND_SIZED, "_and _or _xor", "_reduce"),
    ("shmem_", RMA, "_max _min _sum _prod", "_reduce"),
    ("shmem_", "short int long longlong", "_and _or _xor", "_to_all"),
    ("shmem_", "short int long longlong float double longdouble", "_max _min _sum _prod", "_to_all"),
    ("shmem_", "complexf complexd", "_sum _prod", "_reduce _to_all"),
    ("shmem_", "int long longlong", "_cswap _finc _inc _fadd _add"),
    ("shmem_", "int long longlong float double", "_fetch _set _swap"),
    ("shmem_", "init init_thread query_thread finalize global_exit my_pe n_pes pe_accessible addr_accessible ptr"),
    ("shmem_", "info_get_version info_get_name pcontrol malloc malloc_with_hints calloc align realloc free"),
    ("shmem_", "barrier_all barrier sync_all sync signal_fetch signal_wait_until wait wait_until"),
    ("shmem_", "set_lock test_lock clear_lock ctx_create ctx_destroy ctx_get_team"),
    ("shmem_team_", "my_pe n_pes get_config translate_pe split_strided split_2d destroy create_ctx sync"),
    ("start_pes _my_pe _num_pes shmalloc shfree shrealloc shmemalign",),
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("openshmem"))


def test_the_header_declares_every_specified_routine_and_all_that_it_declares_links(installed):
    source = installed.folder / "everything.c"
    source.write_text("#include <shmem.h>\n")
    text = run("cc", "-E", "-P", source, *installed.flags("--cflags")).stdout
    declared = set(re.findall(r"extern __attribute__[^;]*?(\w+) \([^()]*\);", text))
    specified = {"".join(words).replace("-", "") for row in SPECIFIED for words in product(*map(str.split, row))}
    assert len(specified) > 1500
    assert specified | {f"p{name}" for name in specified} <= declared

    table = "".join(f"(void (*)(void)){name},\n" for name in sorted(declared))
    source.write_text(f"#include <shmem.h>\nvoid (*all[])(void) = {{{table}}};\nint main(void) {{ return 0; }}\n")
    run(installed.build(source, "-std=c11", "-pedantic"))


def test_nothing_clashes_with_another_openshmem(installed):
    assert not (installed.prefix / "include/shmem.h").exists()
    (core,) = installed.prefix.rglob("libsymfuse.so")
    assert "symfuse4init" in (symbols := run("nm", "-D", "--defined-only", core).stdout)
    assert not re.search(r" p?shmem_", symbols)


@pytest.mark.parametrize("flags", ["", "-no-pie", "-Wl,-z,norelro", "-Wl,-z,now", "-fsanitize=address"])
def test_an_old_program_has_symmetric_globals_however_it_is_linked(installed, flags):
    program = installed.build(PROGRAMS / "old_style.c", "-std=gnu89", *flags.split())
    assert installed.launch(4, program).stdout == "10 4\n"


def test_no_write_of_another_thread_is_lost_while_the_globals_move(installed):
    program = installed.build(PROGRAMS / "early_thread.c", "-pthread")
    assert installed.launch(2, program).stdout == "0 lost\n" * 2
    run(program, "handled", status=signal.SIGSEGV)
    run(program, "unhandled", status=-signal.SIGSEGV)
    run(program, "once", status=-signal.SIGSEGV)


@pytest.mark.parametrize("transport", ["shm", "tls"])
def test_mpirun_starts_a_program(installed, transport):
    options = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3"
    program = installed.build(PROGRAMS / "old_style.c")
    assert run("mpirun", *options.split(), program, env={"SYMFUSE_TRANSPORT": transport}).stdout == "6 3\n"


def test_cpp_has_the_generic_routines_and_a_job_can_follow_another(installed):
    program = installed.build(PROGRAMS / "overloads.cpp", "-std=c++11", "-pedantic", compiler="c++")
    assert sorted(installed.launch(3, program).stdout.splitlines()) == [f"PE {pe} passed" for pe in range(3)]


def test_a_cmake_project_in_c_alone_finds_the_target(installed, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(old C)\nfind_package(symfuse REQUIRED)\n"
        f'add_executable(old "{PROGRAMS}/old_style.c")\ntarget_link_libraries(old PRIVATE symfuse::shmem)\n'
    )
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={installed.prefix}")
    run("cmake", "--build", tmp_path)
    assert installed.launch(2, tmp_path / "old").stdout == "3 2\n"
