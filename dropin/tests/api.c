/* Tests the parts of the C interface that the packaged programs do not use. usage: api CASE */
#include "check.h"
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { DEPTH = 4, PATIENCE_MS = 30000 };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static char memory[128];

/* An extended RC QP, declared for writes alone, that is connected to itself. */
static void make_qp(void)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { DEPTH, DEPTH, 1, 1, 16 },
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    CHECK(qp = ibv_create_qp_ex(context, &init));
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 18, .retry_cnt = 7,
        .ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 },
    };
    CHECK(ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid) == 0);
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                         IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    CHECK(qp->state == IBV_QPS_RTS);
}

static void set_up(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && !devices[1]);
    CHECK(context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(channel = ibv_create_comp_channel(context));
    CHECK(cq = ibv_create_cq(context, 16, memory, channel, 0));
    CHECK(mr = ibv_reg_mr(pd, memory, sizeof memory,
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ));
    make_qp();
}

/* Moves the first 8 bytes of the memory to or from `offset`. */
static int post(enum ibv_wr_opcode opcode, int offset, unsigned flags)
{
    struct ibv_sge sge = { (uintptr_t)memory, 8, mr->lkey };
    struct ibv_send_wr *bad, wr = {
        .wr_id = 7, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags,
        .wr.rdma = { (uintptr_t)memory + offset, mr->rkey },
    };
    return ibv_post_send(qp, &wr, &bad);
}

static struct ibv_wc completion(void)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        usleep(100);
    CHECK(count == 1);
    return wc;
}

static void take_cq_event(void)
{
    struct ibv_cq *which;
    void *its_context;
    CHECK(ibv_req_notify_cq(cq, 0) == 0 && post(IBV_WR_RDMA_WRITE, 64, IBV_SEND_SIGNALED) == 0);
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    CHECK(ibv_get_cq_event(channel, &which, &its_context) == 0 && which == cq && its_context == memory);
}

static int wait_for_cq_event(void)
{
    return ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 });
}

static void nonblocking(void)
{
    struct rdma_event_channel *cm = rdma_create_event_channel();
    struct ibv_async_event event;
    set_nonblocking(channel->fd);
    set_nonblocking(context->async_fd);
    set_nonblocking(cm->fd);
    CHECK(wait_for_cq_event() == -1 && errno == EAGAIN);
    CHECK(ibv_get_async_event(context, &event) == -1 && errno == EAGAIN);
    CHECK(rdma_get_cm_event(cm, &(struct rdma_cm_event *){ 0 }) == -1 && errno == EAGAIN);
    take_cq_event();
    CHECK(!is_readable(channel->fd, 0));

    struct ibv_qp_attr drain = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
    CHECK(ibv_modify_qp(qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0);
    CHECK(is_readable(context->async_fd, PATIENCE_MS) && ibv_get_async_event(context, &event) == 0);
    CHECK(event.event_type == IBV_EVENT_SQ_DRAINED && event.element.qp == qp);
    ibv_ack_async_event(&event);
    CHECK(ibv_destroy_qp(qp) == 0);
}

static void ignore(int signal) { (void)signal; }

static void *waiter(void *unused)
{
    (void)unused;
    return (void *)(long)wait_for_cq_event();
}

static void interruption(void)
{
    struct itimerval ticks = { { 0, 10000 }, { 0, 10000 } };
    CHECK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &ticks, NULL) == 0);
    CHECK(wait_for_cq_event() == -1 && errno == EINTR);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL) == 0);

    /* With SA_RESTART only the cancellation ends the wait, and it leaves no lock held. */
    pthread_t thread;
    void *result;
    CHECK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL) == 0);
    CHECK(pthread_create(&thread, NULL, waiter, NULL) == 0);
    for (int i = 0; i < 5; i++)
        usleep(10000), pthread_kill(thread, SIGALRM);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
    take_cq_event();
}

static void *cm_waiter(void *cm)
{
    CHECK(!rdma_get_cm_event(cm, &(struct rdma_cm_event *){ 0 }) && !"an event");
    return NULL;
}

/* Programs end with an event thread still waiting, and that thread must not fail. */
static void closing(void)
{
    struct rdma_event_channel *cm = rdma_create_event_channel();
    pthread_t early, late;
    CHECK(pthread_create(&early, NULL, cm_waiter, cm) == 0);
    usleep(50000);
    rdma_destroy_event_channel(cm);
    CHECK(pthread_create(&late, NULL, cm_waiter, cm) == 0);
    usleep(50000);
    CHECK(!pthread_cancel(early) && !pthread_join(early, NULL) && !pthread_cancel(late) && !pthread_join(late, NULL));
}

static void build_writes(struct ibv_qp_ex *ex, int count)
{
    ibv_wr_start(ex);
    for (int i = 0; i < count; i++) {
        char reused[4] = { 'a' + i, 'a' + i, 'a' + i, 'a' + i };
        ex->wr_id = i, ex->wr_flags = i == count - 1 ? IBV_SEND_SIGNALED : 0;
        ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory + 4 * i);
        ibv_wr_set_inline_data(ex, reused, 4);
    }
}

static void batches(void)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);
    build_writes(ex, 3);
    ibv_wr_abort(ex);
    build_writes(ex, DEPTH + 1);
    CHECK(ibv_wr_complete(ex) == ENOMEM);
    build_writes(ex, 3);
    ibv_wr_send(ex);
    CHECK(ibv_wr_complete(ex) == EINVAL);
    build_writes(ex, 2);
    CHECK(ibv_wr_complete(ex) == 0 && completion().wr_id == 1 && !strcmp(memory, "aaaabbbb"));

    /* The plain call takes what was not declared, and posts a list as far as it can. */
    CHECK(post(IBV_WR_RDMA_READ, 64, IBV_SEND_SIGNALED) == 0 && completion().opcode == IBV_WC_RDMA_READ);
    struct ibv_recv_wr list[DEPTH + 2] = { 0 }, *bad;
    for (int i = 0; i <= DEPTH; i++)
        list[i].next = &list[i + 1];
    CHECK(ibv_post_recv(qp, list, &bad) == ENOMEM && bad == &list[DEPTH]);
}

static void *versioned(const char *name, const char *version)
{
    void *function = dlvsym(dlopen("librdmacm.so", RTLD_NOW), name, version);
    CHECK(function);
    return function;
}

static void newer_calls(void)
{
    int (*resolve)(struct rdma_cm_id *, const char *, const char *, struct rdma_addrinfo *) =
        versioned("rdma_resolve_addrinfo", "RDMACM_1.4");
    int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) = versioned("rdma_query_addrinfo", "RDMACM_1.4");
    int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) = versioned("rdma_write_cm_event", "RDMACM_1.4");
    struct rdma_event_channel *cm = rdma_create_event_channel();
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    struct rdma_addrinfo *info;
    CHECK(rdma_create_id(cm, &id, NULL, RDMA_PS_TCP) == 0 && resolve(id, "127.0.0.1", "7471", NULL) == 0);
    CHECK(rdma_get_cm_event(cm, &event) == 0);
    CHECK(!strcmp(rdma_event_str(event->event), "RDMA_CM_EVENT_ADDRINFO_RESOLVED"));
    CHECK(rdma_ack_cm_event(event) == 0 && query(id, &info) == 0 && info->ai_qp_type == IBV_QPT_RC);
    CHECK(write_event(id, 18, 5, 42) == 0 && rdma_get_cm_event(cm, &event) == 0);
    CHECK(event->status == 5 && *(uint64_t *)&event->param == 42 && rdma_ack_cm_event(event) == 0);

    /* With no channel each call waits for its event. */
    CHECK(rdma_migrate_id(id, NULL) == 0);
    CHECK(rdma_resolve_addr(id, NULL, info->ai_dst_addr, 2000) == 0 && rdma_resolve_route(id, 2000) == 0);
    CHECK(rdma_get_dst_port(id) == htons(7471) && id->route.path_rec->mtu == IBV_MTU_4096);
    CHECK(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = qp->qp_num }) == -1 && errno == ECONNREFUSED);
    CHECK(rdma_destroy_id(id) == 0);
    rdma_freeaddrinfo(info);

    void *(*alloc_buf)(struct ibv_pd *, size_t, void **) = versioned("ibv_alloc_buf", "IBVERBS_1.17");
    struct ibv_mr *(*reg_buf)(struct ibv_pd *, void *, void *, size_t, int) = versioned("ibv_reg_buf_mr", "IBVERBS_1.17");
    void *buf, *start = alloc_buf(pd, 4096, &buf);
    CHECK(start && reg_buf(pd, buf, start, 4096, 0) && !reg_buf(pd, buf, start, 4097, 0) && errno == EINVAL);
    CHECK(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
}

static struct rdma_cm_event *expect(struct rdma_event_channel *cm, enum rdma_cm_event_type kind)
{
    static struct rdma_cm_event copy;
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(cm, &event) == 0 && event->event == kind);
    copy = *event;
    CHECK(rdma_ack_cm_event(event) == 0);
    return &copy;
}

/* A server takes a request with another vendor's ECE options, and answers with none. */
static void foreign_ece(void)
{
    struct rdma_event_channel *cm = rdma_create_event_channel();
    struct sockaddr_in at = { AF_INET, htons(7471), { htonl(INADDR_LOOPBACK) } };
    struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
    struct ibv_ece ece = { .vendor_id = 0x123456, .options = 1 };
    struct rdma_cm_id *listener, *client, *server;
    CHECK(!rdma_create_id(cm, &listener, NULL, RDMA_PS_TCP) && !rdma_create_id(cm, &client, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&at) && !rdma_listen(listener, 1));
    CHECK(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&at, 2000) && expect(cm, RDMA_CM_EVENT_ADDR_RESOLVED));
    CHECK(!rdma_resolve_route(client, 2000) && expect(cm, RDMA_CM_EVENT_ROUTE_RESOLVED));
    CHECK(!rdma_set_local_ece(client, &ece) && !rdma_connect(client, &(struct rdma_conn_param){ .qp_num = qp->qp_num }));
    server = expect(cm, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
    CHECK(!rdma_create_qp(server, NULL, &init) && !rdma_accept(server, NULL) && server->qp->state == IBV_QPS_RTS);
    CHECK(expect(cm, RDMA_CM_EVENT_CONNECT_RESPONSE) && !rdma_get_remote_ece(client, &ece) && !ece.vendor_id);
}

/* Two frames reach a work queue whose CQ has room for one. */
static void work_queue_overrun(void)
{
    static uint8_t key[40];
    struct ibv_cq *small = ibv_create_cq(context, 1, NULL, NULL, 0);
    struct ibv_wq *wq = ibv_create_wq(context, &(struct ibv_wq_init_attr){
        .max_wr = 2, .max_sge = 1, .pd = pd, .cq = small });
    CHECK(wq && !ibv_modify_wq(wq, &(struct ibv_wq_attr){ .attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY }));
    struct ibv_qp *spreader = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_RAW_PACKET, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .rwq_ind_tbl = ibv_create_rwq_ind_table(context, &(struct ibv_rwq_ind_table_init_attr){ .ind_tbl = &wq }),
        .rx_hash_conf = { IBV_RX_HASH_FUNC_TOEPLITZ, sizeof key, key, IBV_RX_HASH_SRC_IPV4 } });
    struct { struct ibv_flow_attr head; struct ibv_flow_spec_eth any; } rule = {
        { .size = sizeof rule, .num_of_specs = 1, .port = 1 }, { .type = IBV_FLOW_SPEC_ETH, .size = sizeof rule.any },
    };
    CHECK(spreader && ibv_create_flow(spreader, &rule.head));
    struct ibv_qp *sender = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET, .cap = { 2, 0, 1 } });
    for (struct ibv_qp_attr to = { IBV_QPS_INIT, .port_num = 1 }; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
        CHECK(sender && !ibv_modify_qp(sender, &to, IBV_QP_STATE | (to.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));

    struct ibv_sge frame = { (uintptr_t)memory, 64, mr->lkey }, room = { (uintptr_t)memory + 64, 64, mr->lkey };
    struct ibv_recv_wr *bad_recv, recv = { .sg_list = &room, .num_sge = 1 };
    struct ibv_send_wr *bad_send, send = { .sg_list = &frame, .num_sge = 1, .opcode = IBV_WR_SEND };
    for (int i = 0; i < 2; i++)
        CHECK(!ibv_post_wq_recv(wq, &recv, &bad_recv) && !ibv_post_send(sender, &send, &bad_send));
    struct ibv_async_event event;
    CHECK(is_readable(context->async_fd, PATIENCE_MS) && !ibv_get_async_event(context, &event));
    CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == small);
    ibv_ack_async_event(&event);
    CHECK(is_readable(context->async_fd, PATIENCE_MS) && !ibv_get_async_event(context, &event));
    CHECK(event.event_type == IBV_EVENT_WQ_FATAL && event.element.wq == wq);
    ibv_ack_async_event(&event);
}

static void null_pointers(void)
{
    CHECK(!ibv_alloc_pd(NULL) && errno == EINVAL);
    CHECK(!ibv_create_qp(pd, NULL) && ibv_modify_qp(qp, NULL, 0) == EINVAL && ibv_destroy_cq(NULL) == EINVAL);
    CHECK(rdma_get_cm_event(NULL, NULL) == -1 && rdma_listen(NULL, 0) == -1 && errno == EINVAL);
}

static void null_results(void)
{
    struct ibv_async_event event;
    struct ibv_cq *which;
    void *its_context;
    CHECK(ibv_req_notify_cq(cq, 0) == 0 && post(IBV_WR_RDMA_WRITE, 64, IBV_SEND_SIGNALED) == 0);
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    CHECK(ibv_get_cq_event(channel, NULL, &its_context) == -1 && errno == EINVAL && is_readable(channel->fd, 0));
    CHECK(ibv_get_cq_event(channel, &which, NULL) == -1 && errno == EINVAL && is_readable(channel->fd, 0));
    CHECK(wait_for_cq_event() == 0);
    ibv_ack_cq_events(cq, 1);

    struct ibv_qp_attr drain = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
    CHECK(ibv_modify_qp(qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0);
    CHECK(is_readable(context->async_fd, PATIENCE_MS));
    CHECK(ibv_get_async_event(context, NULL) == -1 && errno == EINVAL && is_readable(context->async_fd, 0));
    CHECK(ibv_get_async_event(context, &event) == 0);
    ibv_ack_async_event(&event);

    /* Nor does a refusal wait for an event, or leave one to acknowledge. */
    CHECK(ibv_get_cq_event(channel, NULL, NULL) == -1 && ibv_get_async_event(context, NULL) == -1);
    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0);
}

static int open_descriptors(void)
{
    int count = 0;
    DIR *all = opendir("/proc/self/fd");
    while (readdir(all))
        count++;
    closedir(all);
    return count;
}

static void refused_migration(void)
{
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    int before = open_descriptors();
    CHECK(rdma_migrate_id(id, NULL) == -1 && rdma_migrate_id(id, id->channel) == -1 && errno == EINVAL);
    CHECK(open_descriptors() == before && !rdma_listen(id, 1));
}

static void refused_qp(void)
{
    struct sockaddr_in at = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&at));
    int before = open_descriptors();
    struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1 << 30, 1, 1, 1 } };
    CHECK(rdma_create_qp(id, NULL, &init) == -1 && open_descriptors() == before);
}

static void forking(void)
{
    int status;
    if (fork() == 0) {
        make_qp();
        take_cq_event();
        exit(completion().status);
    }
    CHECK(wait(&status) > 0 && status == 0 && !is_readable(channel->fd, 0));
    take_cq_event();
}

/* For the remaining cases, CI checks what the library prints. */

static void bad_write(void)
{
    CHECK(post(IBV_WR_RDMA_WRITE, 124, 0) == 0 && completion().status != IBV_WC_SUCCESS);
}

static void flood(void)
{
    for (int i = 0; i < 1000; i++)
        CHECK(ibv_dealloc_pd(pd) == EBUSY);
}

static void unsignalled(void)
{
    for (int i = 0; i < DEPTH; i++)
        CHECK(post(IBV_WR_RDMA_WRITE, 64, 0) == 0);
    CHECK(post(IBV_WR_RDMA_WRITE, 64, 0) == ENOMEM);
}

static volatile int acknowledged;

/* Acknowledges once the library has complained, on what is now standard error. */
static void *acknowledge_late(void *complaints)
{
    char line[200] = { 0 };
    CHECK(read(*(int *)complaints, line, sizeof line - 1) > 0);
    printf("%s", line);
    acknowledged = 1;
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

static void unacknowledged(void)
{
    int ends[2];
    pthread_t thread;
    take_cq_event();
    CHECK(pipe(ends) == 0 && dup2(ends[1], 2) == 2 && !pthread_create(&thread, NULL, acknowledge_late, ends));
    CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0 && acknowledged);
}

static void changed_buffer(void)
{
    CHECK(post(IBV_WR_RDMA_WRITE, 64, IBV_SEND_SIGNALED) == 0);
    memory[0]++;
    CHECK(completion().status == IBV_WC_SUCCESS);
}

static void tidy(void)
{
    CHECK(post(IBV_WR_RDMA_WRITE, 64, IBV_SEND_SIGNALED) == 0 && completion().status == IBV_WC_SUCCESS);
    memory[0]++;
    rdma_free_devices(rdma_get_devices(NULL));
    CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_close_device(context));
}

int main(int argc, char **argv)
{
#define CASE(name) if (argc == 2 && !strcmp(argv[1], #name)) return set_up(), name(), 0
    CASE(nonblocking); CASE(interruption); CASE(batches); CASE(newer_calls); CASE(null_pointers);
    CASE(forking); CASE(bad_write); CASE(flood); CASE(unsignalled); CASE(unacknowledged);
    CASE(changed_buffer); CASE(closing); CASE(foreign_ece); CASE(work_queue_overrun);
    CASE(tidy); CASE(null_results); CASE(refused_migration); CASE(refused_qp);
    CHECK(!"a known case");
}
