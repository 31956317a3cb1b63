/* 32 processes on one address write to each other in pairs, while some are killed. */
#include "check.h"
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

/* Process i talks to i ^ 1. One more pair joins after the deaths. */
enum { CROWD = 32, ALL = CROWD + 2, SIZE = 16384 };

static volatile struct { int listening; long writes; double disconnected_at; } *shared;
static pid_t pids[ALL];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define AWAIT(condition) \
    for (double limit = now() + 60; !(condition); usleep(2000)) CHECK(now() < limit && #condition)

struct place { uint64_t addr; uint32_t rkey; };

static void member(int me)
{
    static char memory[2][SIZE];
    char port[16];
    int listens = me % 2 == 0;
    struct rdma_addrinfo *info, hints = { .ai_flags = listens ? RAI_PASSIVE : 0 };
    struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
    struct rdma_cm_id *id;
    struct place theirs;
    sprintf(port, "%d", 7000 + me / 2);
    CHECK(rdma_getaddrinfo("127.0.0.1", port, &hints, &info) == 0 && rdma_create_ep(&id, info, NULL, &init) == 0);
    if (listens) {
        CHECK(rdma_listen(id, 1) == 0);
        shared[me].listening = 1;
        CHECK(rdma_get_request(id, &id) == 0);
        memcpy(&theirs, id->event->param.conn.private_data, sizeof theirs);
    }
    struct ibv_mr *mr = rdma_reg_write(id, memory, sizeof memory);
    struct place mine = { (uintptr_t)memory[1], mr->rkey };
    struct rdma_conn_param param = { &mine, sizeof mine, 1, 1, .retry_count = 7 };
    CHECK((listens ? rdma_accept(id, &param) : rdma_connect(id, &param)) == 0);
    if (!listens)
        memcpy(&theirs, id->event->param.conn.private_data, sizeof theirs);

    /* One write is always in flight, or about to be, until the CM has news. */
    struct pollfd events[] = { { id->channel->fd, POLLIN, 0 }, { id->send_cq_channel->fd, POLLIN, 0 } };
    while (!is_readable(id->channel->fd, 5)) {
        struct ibv_wc wc;
        CHECK(ibv_req_notify_cq(id->send_cq, 0) == 0);
        CHECK(rdma_post_write(id, NULL, memory[0], SIZE, mr, 0, theirs.addr, theirs.rkey) == 0);
        CHECK(poll(events, 2, -1) > 0);
        if (events[0].revents)
            break;
        CHECK(ibv_get_cq_event(id->send_cq_channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }) == 0);
        CHECK(ibv_poll_cq(id->send_cq, 1, &wc) == 1);
        if (wc.status != IBV_WC_SUCCESS)
            break;
        shared[me].writes++;
    }
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(id->channel, &event) == 0 && event->event == RDMA_CM_EVENT_DISCONNECTED);
    shared[me].disconnected_at = now();
    exit(0);
}

static void start_pair(int first)
{
    for (int i = first; i < first + 2; i++) {
        CHECK((pids[i] = fork()) >= 0);
        if (pids[i] == 0)
            prctl(PR_SET_PDEATHSIG, SIGKILL), member(i);
        AWAIT(shared[first].listening);
    }
}

static void all_carry_on(void)
{
    long before[ALL];
    for (int i = 0; i < ALL; i++)
        before[i] = shared[i].writes;
    for (int i = 0; i < ALL; i++) {
        AWAIT(!pids[i] || shared[i].writes >= before[i] + 5);
        CHECK(!pids[i] || !shared[i].disconnected_at);
    }
}

int main(void)
{
    shared = mmap(NULL, ALL * sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < CROWD; i += 2)
        start_pair(i);
    /* Kill the base port's holder, the process that takes it over, a client and the last one. */
    int victims[] = { 0, 2, 17, 31 }, late = 0, status;
    for (int turn = 0; turn < 4; turn++) {
        int victim = victims[turn], peer = victim ^ 1;
        all_carry_on();
        double killed_at = now();
        CHECK(kill(pids[victim], SIGKILL) == 0 && waitpid(pids[victim], NULL, 0) > 0);
        AWAIT(shared[peer].disconnected_at);
        CHECK(waitpid(pids[peer], &status, 0) > 0 && status == 0);
        pids[victim] = pids[peer] = 0;
        printf("%.0f ms ", 1e3 * (shared[peer].disconnected_at - killed_at));
        late += shared[peer].disconnected_at - killed_at > 1;
    }
    puts("from kill -9 to DISCONNECTED");
    /* A loaded machine may hold up some of the processes, but not all four. */
    CHECK(late < 4);
    start_pair(CROWD);
    all_carry_on();
    for (int i = 0; i < ALL; i++)
        CHECK(!pids[i] || (kill(pids[i], SIGKILL) == 0 && waitpid(pids[i], NULL, 0) > 0));
}
