/* A stand-in for libnvidia-ml with one GPU. Each call reads the file that STAND_IN_GPU names:
   a mode (ok, hang, crash, lost, mig, mps, unsupported, bogus or absent), a PID, its percent and its MiB.
   Each start adds a byte to that file's name plus ".device", and keeps it open as NVML keeps /dev/nvidiactl. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { SUCCESS, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
typedef struct { unsigned pid; unsigned long long bytes; unsigned instance, compute_instance; } Process;
typedef struct { unsigned pid; unsigned long long at; unsigned sm, memory, encoder, decoder; } Sample;

static char mode[16];
static unsigned pid, percent, mebibytes;
static int is(const char *name) { return !strcmp(mode, name); }

static int state(void) {
  FILE *file = fopen(getenv("STAND_IN_GPU"), "r");
  if (fscanf(file, "%15s %u %u %u", mode, &pid, &percent, &mebibytes) != 4) abort();
  fclose(file);
  while (is("hang")) pause();
  if (is("crash")) abort();
  return is("lost") ? GPU_IS_LOST : SUCCESS;
}

static int has_room(unsigned *count, void *items, unsigned needed) {
  int fits = items && *count >= needed;
  *count = needed;
  return fits;
}

int nvmlInitWithFlags(unsigned flags) {
  char device[4096];
  snprintf(device, sizeof device, "%s.device", getenv("STAND_IN_GPU"));
  if (write(open(device, O_WRONLY | O_CREAT | O_APPEND, 0600), ".", 1) != 1) abort();
  return state(), is("absent") ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return *handle = mode, state(); }
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned room) { return strcpy(uuid, "GPU-0a1b"), SUCCESS; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *handle, unsigned *count, Process *found) { return *count = 0, state(); }

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *found) {
  if (state()) return GPU_IS_LOST;
  if (!pid) return *count = 0, SUCCESS;
  if (!has_room(count, found, 1)) return INSUFFICIENT_SIZE;
  *found = (Process){pid, is("bogus") ? -1ULL : (unsigned long long)mebibytes << 20};
  return SUCCESS;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *handle, unsigned *count, Process *found) {
  return is("mps") ? nvmlDeviceGetComputeRunningProcesses_v3(handle, count, found) : (*count = 0, SUCCESS);
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
  return is("mig") ? (*current = *pending = 1, SUCCESS) : NOT_SUPPORTED;
}

/* Beside the present sample it always has one from an hour ago, as a driver's buffer does for a new reader. */
int nvmlDeviceGetProcessUtilization(void *handle, Sample *found, unsigned *count, unsigned long long since) {
  struct timeval now;
  gettimeofday(&now, 0);
  unsigned long long at = now.tv_sec * 1000000ULL + now.tv_usec;
  if (state()) return GPU_IS_LOST;
  if (is("unsupported")) return NOT_SUPPORTED;
  if (!percent || is("mig") || is("mps")) return NOT_FOUND;
  if (!has_room(count, found, 2)) return INSUFFICIENT_SIZE;
  found[0] = (Sample){pid, at - 3600000000ULL, 99};
  found[1] = (Sample){pid, at, is("bogus") ? 3277 : percent};
  return SUCCESS;
}
