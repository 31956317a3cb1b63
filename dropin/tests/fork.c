/* A child can use the library whatever its parent's other threads were doing. usage: fork CASE */
#include "check.h"
#include <pthread.h>
#include <sys/wait.h>

enum { FORKS = 200, PATIENCE_S = 30 };

/* The program's own lock, which it holds around calls and takes around a fork. */
static pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;
static void take_own(void) { pthread_mutex_lock(&own); }
static void release_own(void) { pthread_mutex_unlock(&own); }

static struct ibv_context *first_device(void)
{
    struct ibv_context **all = rdma_get_devices(NULL), *first;
    CHECK(all && (first = all[0]));
    rdma_free_devices(all);
    return first;
}

static void use_ids(void)
{
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_destroy_id(id));
}

static void use_objects(void)
{
    struct ibv_cq *cq = ibv_create_cq(first_device(), 1, NULL, NULL, 0);
    CHECK(cq && !ibv_destroy_cq(cq));
}

static void use_contexts(void)
{
    struct ibv_context *context = ibv_open_device(first_device()->device);
    CHECK(context && !ibv_close_device(context));
}

static void use_own_lock(void)
{
    take_own(), use_objects(), release_own();
    usleep(100);
}

static void *repeat(void *use)
{
    for (;;)
        ((void (*)(void))use)();
    return NULL;
}

static void start(void (*use)(void))
{
    CHECK(!pthread_create(&(pthread_t){ 0 }, NULL, repeat, use));
}

static void in_child(void (*body)(void))
{
    int status;
    pid_t child = fork();
    if (child == 0)
        alarm(PATIENCE_S), body(), _exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void use_all(void)
{
    use_ids(), use_objects(), use_contexts();
}

static void busy(void)
{
    CHECK(!pthread_atfork(take_own, release_own, release_own));
    use_all();
    start(use_ids), start(use_objects), start(use_contexts), start(use_own_lock);
    for (int i = 0; i < FORKS; i++)
        in_child(use_all);
}

static void fork_during_first_call(void)
{
    start(use_ids);
    for (int i = 0; i < 3; i++)
        in_child(use_all);
}

static void first_call(void)
{
    for (int i = 0; i < FORKS / 4; i++)
        in_child(fork_during_first_call);
}

int main(int argc, char **argv)
{
#define CASE(name) if (argc == 2 && !strcmp(argv[1], #name)) name(), _exit(0)
    CASE(busy); CASE(first_call);
    CHECK(!"a known case");
}
