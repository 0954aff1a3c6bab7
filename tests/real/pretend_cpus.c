/* Preloaded, this makes a process count PRETEND_CPUS processors. It changes thread counts, not speed.
 * Intel's and LLVM's OpenMP ask the kernel directly unless KMP_AFFINITY=disabled. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int get_nprocs(void) { return atoi(getenv("PRETEND_CPUS")); }
int get_nprocs_conf(void) { return get_nprocs(); }

int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *mask) {
  memset(mask, 0, bytes);
  for (int left = get_nprocs(); left--;) CPU_SET_S(left, bytes, mask);
  return 0;
}

int pthread_getaffinity_np(pthread_t thread, size_t bytes, cpu_set_t *mask) {
  return sched_getaffinity(0, bytes, mask);
}

long sysconf(int question) {
  long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
  int about_cpus = question == _SC_NPROCESSORS_CONF || question == _SC_NPROCESSORS_ONLN;
  return about_cpus ? get_nprocs() : real(question);
}
