/* Runs inside test containers, and reports what the kernel and the loader say. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int open_errno(const char *path, int flags) {
    int fd = open(path, flags | O_NONBLOCK | O_NOCTTY);
    return fd < 0 ? errno : close(fd);
}

/* Until `stop` exists, count how often each path is denied. */
static void hammer(const char *stop, int count, char **paths) {
    long rounds = 0, denied[count];
    memset(denied, 0, sizeof denied);
    for (; access(stop, F_OK) != 0; rounds++, usleep(3000))
        for (int i = 0; i < count; i++)
            denied[i] += open_errno(paths[i], O_RDWR) == EPERM;
    printf("%ld", rounds);
    for (int i = 0; i < count; i++)
        printf(" %ld", denied[i]);
    puts("");
}

/* The CUDA version behind each name, then how many copies of libcuda that took. */
static int cuda_versions(int count, char **names) {
    void *seen[count];
    int copies = 0;
    for (int i = 0; i < count; i++) {
        int version = 0, known = 0;
        int (*get)(int *) = dlsym(seen[i] = dlopen(names[i], RTLD_NOW), "cuDriverGetVersion");
        if (!seen[i] || !get || get(&version))
            return printf("%s is unusable\n", names[i]), 1;
        for (int j = 0; j < i; j++)
            known |= seen[j] == seen[i];
        copies += !known;
        printf("%d ", version);
    }
    return printf("%d\n", copies), 0;
}

int main(int argc, char **argv) {
    const char *command = argv[1];
    if (!strcmp(command, "hammer")) {
        hammer(argv[2], argc - 3, argv + 3);
        return 0;
    }
    if (!strcmp(command, "call")) { /* a loader's first function, which loads its drivers */
        void *library = dlopen(argv[2], RTLD_NOW);
        unsigned count;
        int (*function)(void *, void *, void *) = library ? dlsym(library, argv[3]) : NULL;
        if (!function)
            return puts(dlerror()), 1;
        if (argv[3][0] == 'v')
            function(NULL, &count, NULL);
        else
            function(NULL, NULL, &count);
        return 0;
    }
    if (!strcmp(command, "without-sys-admin")) /* as an entrypoint that drops its privilege */
        return prctl(PR_CAPBSET_DROP, 21) || pause();
    if (!strcmp(command, "hold")) /* no driver is behind a simulated node, so it cannot be opened */
        return open(argv[2], O_PATH) < 0 || puts("held") < 0 || fflush(stdout) || pause();
    if (!strcmp(command, "swap")) /* each name with the next, for ever */
        for (;;)
            for (int i = 2; i + 1 < argc; i += 2)
                renameat2(AT_FDCWD, argv[i], AT_FDCWD, argv[i + 1], RENAME_EXCHANGE);
    if (!strcmp(command, "connect")) {
        struct sockaddr_un to = {AF_UNIX};
        strncpy(to.sun_path, argv[2], sizeof to.sun_path - 1);
        int failed = connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&to, sizeof to);
        return printf("%d\n", failed ? errno : 0), 0;
    }
    if (!strcmp(command, "cuinit")) {
        int (*init)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
        return printf("%d\n", init(0)), 0;
    }
    if (!strcmp(command, "gdr")) {
        void *(*gdr_open)(void) = dlsym(dlopen("libgdrapi.so.2", RTLD_NOW), "gdr_open");
        return puts(gdr_open() ? "opens" : "fails"), 0;
    }
    if (!strcmp(command, "cuda"))
        return cuda_versions(argc - 2, argv + 2);
    for (int i = 2; i < argc; i++) {
        if (!strcmp(command, "open")) {
            printf("%d\n", open_errno(argv[i], O_RDWR));
        } else if (!strcmp(command, "access")) { /* F_OK, R_OK, W_OK and both */
            for (int mode = 0; mode <= 6; mode += 2)
                printf("%d", access(argv[i], mode) == 0);
            puts("");
        } else {
            struct link_map *map;
            void *library = dlopen(argv[i], RTLD_NOW);
            puts(library && !dlinfo(library, RTLD_DI_LINKMAP, &map) ? map->l_name : "missing");
        }
    }
    return 0;
}
