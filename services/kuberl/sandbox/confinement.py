"""Landlock says which files a process may touch, and seccomp what else it may do. Both bind all that it starts."""

import ctypes
import errno
import os
import socket
import sys
import tempfile
from pathlib import Path

import pyseccomp as seccomp
from py_landlock import AccessFs, Landlock, get_abi_version

_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib")
_DEVICES = ("/dev/zero", "/dev/random", "/dev/urandom", "/etc/ld.so.cache")
_READ = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
_OWN = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.MAKE_SOCK | AccessFs.IOCTL_DEV)

# Any other call fails with ENOSYS, which makes libc fall back from clone3, openat2 and fallocate to those below.
_ALLOWED = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close close_range dup dup2 dup3 creat
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    mknod mknodat ftruncate fsync fdatasync fadvise64 umask sendfile pipe pipe2 eventfd eventfd2
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    brk mmap munmap mremap mprotect madvise msync mincore membarrier futex rseq set_tid_address set_robust_list
    arch_prctl execve execveat exit exit_group wait4 waitid restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending rt_sigtimedwait sigaltstack pause alarm
    setitimer getitimer timer_create timer_settime timer_gettime timer_delete nanosleep clock_nanosleep
    clock_gettime clock_getres gettimeofday time times getrusage getrlimit setrlimit getrandom uname sysinfo getcpu
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getgroups getresuid getresgid getpriority
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_min sched_get_priority_max
"""
# Landlock does not guard a file's mode, owner or times, and touch, cp and tar stop if these fail. And a process that
# cannot leave its group is sure to be found. So all of these succeed, and do nothing.
_IGNORED = "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes utimensat setsid setpgid sched_setaffinity"
_SIGNALS = "kill tkill tgkill"
# F_DUPFD to F_SETLKW, F_DUPFD_CLOEXEC and F_GETPIPE_SZ. Not F_SETOWN, through which a signal could be sent.
_FCNTL = (*range(8), 1030, 1032)
# TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX.
_IOCTL = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# Every CLONE_NEW*, CLONE_PARENT and CLONE_PTRACE.
_ODD_CLONES = 0x7E020000 | 0x8000 | 0x2000
_SECCOMP_SET_MODE_FILTER = 1
_NEW_LISTENER = 8


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("filter", ctypes.c_char_p))


class Confinement:
    """Made once, since compiling the filter is slow. Raises if the kernel or the machine lacks what it needs."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._seccomp = seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp")
        # From ABI 6 Landlock keeps signals inside. Before that, none may be sent at all.
        self._filter = _compile(signals=get_abi_version() >= 6)
        # Not the prefixes themselves, which may be a project's folder.
        prefixes = {sys.prefix, sys.base_prefix}
        python = [f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
        self._readable = [path for path in map(Path, (*_SYSTEM, *_DEVICES, *python)) if path.exists()]

    def enter(self, folder: str) -> int:
        """Confines this process for good. Returns a descriptor on which each of its forks waits for an answer."""
        rules = Landlock(strict=False)
        for path in self._readable:
            rules.add_path_rule(path, access=_READ if path.is_dir() else AccessFs.READ_FILE)
        rules.add_path_rule("/dev/null", access=AccessFs.READ_FILE | AccessFs.WRITE_FILE)
        rules.add_path_rule(folder, access=_OWN)
        rules.apply()
        # No capabilities, even for root. Landlock has set no_new_privs, so exec brings none back.
        self._call(self._libc.capset, (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        program = _Program(len(self._filter) // 8, self._filter)
        return self._call(
            self._libc.syscall, self._seccomp, _SECCOMP_SET_MODE_FILTER, _NEW_LISTENER, ctypes.byref(program)
        )

    @staticmethod
    def _call(function: "ctypes._NamedFuncPointer", *arguments: object) -> int:
        if (result := int(function(*arguments))) < 0:
            raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")
        return result


def _compile(*, signals: bool) -> bytes:
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    allow = seccomp.ALLOW
    arg = seccomp.Arg
    for action, names in (
        (allow, _ALLOWED),
        (seccomp.ERRNO(0), _IGNORED),
        (allow if signals else seccomp.ERRNO(errno.EPERM), _SIGNALS),
        (seccomp.ERRNO(errno.EPERM), "socket"),
        (
            seccomp.ERRNO(errno.ENOTSUP),
            " ".join(f"{on}{verb}xattr" for on in ("", "l", "f") for verb in ("get", "set", "list")),
        ),
        (seccomp.NOTIFY, "fork vfork"),
    ):
        for name in names.split():
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
                rules.add_rule(action, name)
    rules.add_rule(seccomp.NOTIFY, "clone", arg(0, seccomp.MASKED_EQ, _ODD_CLONES, 0))
    # Before ABI 3, Landlock lets a file be truncated by opening it for reading.
    for name, flags in (("open", 1), ("openat", 2)):
        for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
            rules.add_rule(allow, name, arg(flags, seccomp.MASKED_EQ, mask, value))
    # A datagram socket could send to any named socket of the machine. A connected stream cannot.
    stream = arg(1, seccomp.MASKED_EQ, 0xF, socket.SOCK_STREAM)
    rules.add_rule(allow, "socketpair", arg(0, seccomp.EQ, socket.AF_UNIX), stream)
    rules.add_rule(allow, "prlimit64", arg(0, seccomp.EQ, 0))
    for name, commands in (("fcntl", _FCNTL), ("ioctl", _IOCTL)):
        for command in commands:
            rules.add_rule(allow, name, arg(1, seccomp.EQ, command))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
