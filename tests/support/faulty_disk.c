// For LD_PRELOAD. While a file of the fault's name exists in $DISK_FAULTS, the state directory has that fault.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *flag(const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("DISK_FAULTS"), name);
    return path;
}

static int has(const char *fault) { return access(flag(fault), F_OK) == 0; }

static void note(const char *what) { close(syscall(SYS_openat, AT_FDCWD, flag(what), O_CREAT | O_WRONLY, 0600)); }

int fsync(int descriptor) {
    if (syscall(SYS_gettid) == getpid()) note("synced-on-main-thread");
    if (has("blocked")) note("waiting");
    while (has("blocked")) usleep(2000);
    if (has("failing")) return errno = EIO, -1;
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) { return fsync(descriptor); }

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (strstr(path, "/ledger.db")) {
        int creates = flags & O_CREAT && access(path, F_OK) != 0;
        if (has("read-only") && (creates || (flags & O_ACCMODE) != O_RDONLY)) return errno = EROFS, -1;
        if (has("no-inodes") && creates) return errno = ENOSPC, -1;
        if (has("unreadable")) return errno = EACCES, -1;
    }
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open(const char *path, int flags, ...) __attribute__((alias("open64")));
