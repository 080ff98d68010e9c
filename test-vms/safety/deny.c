/* deny perf|ptrace PROGRAM...: runs a program under a seccomp filter that answers those calls with EPERM.
   deny NUMBER PROGRAM...: the filter kills it for the system call of that number. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count < 3) return 2;
    int is_perf = strcmp(arguments[1], "perf") == 0;
    unsigned fatal = (unsigned)atoi(arguments[1]);
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, fatal ? fatal : is_perf ? SYS_perf_event_open : SYS_ptrace, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, fatal ? fatal : is_perf ? SYS_perf_event_open : SYS_process_vm_readv, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, fatal ? SECCOMP_RET_KILL_PROCESS : SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        execvp(arguments[2], arguments + 2);
    perror(arguments[2]);
    return 2;
}
