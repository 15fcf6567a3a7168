// Arguments, settings and the making of groups.
#include <cstring>
#include <filesystem>

#include "job.h"

namespace {

TEST(Names, AreGivenForEveryStatusDtypeAndPath)
{
    EXPECT_STREQ(sw_version(), SW_VERSION);
    EXPECT_STREQ(sw_status_text(SW_ERR_TIMEOUT), "timed out");
    EXPECT_STREQ(sw_path_name(SW_PATH_SINGLE_COPY), "single copy");
    sw_dtype_t dtype{};
    EXPECT_OK(sw_dtype_from_name("float8_e5m2", &dtype));
    EXPECT_EQ(dtype, SW_FLOAT8_E5M2);
    EXPECT_ERROR(sw_dtype_from_name("float9", &dtype), SW_ERR_UNSUPPORTED, "float9");
}

TEST(Arguments, OfATransferAreNamedWhenWrong)
{
    Job{1}.run([](Rank &me) {
        sw_request_t *request = nullptr;
        const sw_tensor_t good = me.buffer(4).tensor;
        auto send = [&](const auto &change) {
            sw_tensor_t tensor = good;
            change(tensor);
            return sw_isend(me.group.get(), &tensor, 0, 0, &request);
        };
        const int64_t negative = -4, huge[] = {INT64_MAX, 2};
        EXPECT_ERROR(send([](auto &t) { t.data = nullptr; }), SW_ERR_INVALID,
                     "tensor->data is NULL");
        EXPECT_ERROR(send([](auto &t) { t.shape = nullptr; }), SW_ERR_INVALID, "shape is NULL");
        EXPECT_ERROR(send([](auto &t) { t.ndim = 65; }), SW_ERR_INVALID, "ndim is 65");
        EXPECT_ERROR(send([](auto &t) { std::memset(&t.dtype, 1, sizeof t.dtype); }),
                     SW_ERR_INVALID, "dtype is");
        EXPECT_ERROR(send([](auto &t) { std::memset(&t.memory, 1, sizeof t.memory); }),
                     SW_ERR_INVALID, "memory is");
        EXPECT_ERROR(send([&](auto &t) { t.shape = &negative; }), SW_ERR_INVALID, "shape[0] is -4");
        EXPECT_ERROR(send([&](auto &t) {
                         t.shape = huge;
                         t.ndim = 2;
                     }),
                     SW_ERR_INVALID, "2^63");
        EXPECT_ERROR(send([](auto &t) {
                         t.memory = SW_MEMORY_CUDA;
                         t.device = 7;
                     }),
                     SW_ERR_INVALID, "device is 7");
        EXPECT_ERROR(sw_isend(me.group.get(), &good, SW_ANY_SOURCE, 0, &request), SW_ERR_INVALID,
                     "destination is -1");
        EXPECT_ERROR(sw_irecv(me.group.get(), &good, 1, 0, &request), SW_ERR_INVALID,
                     "source is 1");
        EXPECT_ERROR(sw_irecv(nullptr, &good, 0, 0, &request), SW_ERR_INVALID, "group is NULL");
        EXPECT_ERROR(sw_irecv(me.group.get(), nullptr, 0, 0, &request), SW_ERR_INVALID,
                     "tensor is NULL");
        EXPECT_ERROR(sw_ibarrier(me.group.get(), nullptr), SW_ERR_INVALID, "request_out is NULL");
        EXPECT_ERROR(sw_request_wait(nullptr, 0), SW_ERR_INVALID, "request is NULL");
        EXPECT_EQ(request, nullptr);
        EXPECT_OK(sw_group_close(me.group.get()));
    });
}

TEST(Arguments, AllowTheMostDimensions)
{
    Job{1}.run([](Rank &me) {
        const std::vector<int64_t> shape(SW_MAX_DIMS, 1);
        Buffer &sent = me.buffer(1, 3);
        sent.tensor.shape = shape.data();
        sent.tensor.ndim = SW_MAX_DIMS;
        EXPECT_OK(me.wait(me.isend(sent, 0)));
        me.expect(1, 3, 0);
    });
}

TEST(Arguments, OfAGroupAreNamedWhenWrong)
{
    Job{.size = 1, .join = false}.run([](Rank &) {
        const sw_store_t failing{
            nullptr, [](void *, const char *, const void *, size_t) { return "disk on fire"; },
            [](void *, const char *, void *, size_t, size_t *) { return "disk on fire"; }};
        auto create = [&](const auto &change) {
            sw_group_config_t config{sizeof config, &failing, nullptr, 0,      2,
                                     nullptr,       0,        nullptr, nullptr};
            change(config);
            sw_group_t *group = nullptr;
            return sw_group_create(&config, &group);
        };
        const std::string name(SW_MAX_NAME + 1, 'x');
        EXPECT_ERROR(create([](auto &c) { c.struct_size = 8; }), SW_ERR_INVALID,
                     "struct_size is 8");
        EXPECT_ERROR(create([](auto &c) { c.store = nullptr; }), SW_ERR_INVALID, "store is NULL");
        EXPECT_ERROR(create([](auto &c) { c.size = 0; }), SW_ERR_INVALID, "size is 0");
        EXPECT_ERROR(create([](auto &c) { c.rank = 2; }), SW_ERR_INVALID, "rank is 2");
        EXPECT_ERROR(create([&](auto &c) { c.name = name.c_str(); }), SW_ERR_INVALID,
                     "name is longer");
        EXPECT_ERROR(create([](auto &) {}), SW_ERR_STORE, "disk on fire");
        sw_store_t *store = nullptr;
        EXPECT_ERROR(sw_file_store_open("/no/such/place", &store), SW_ERR_STORE, "/no/such/place");
    });
}

TEST(Settings, AreNamedWhenMalformed)
{
    const std::vector<std::pair<std::string, std::string>> cases = {
        {"STAGEWIRE_SINGLE_COPY", "2"},     {"STAGEWIRE_CUDA_IPC", "maybe"},
        {"STAGEWIRE_SEND_BUDGET", "-1"},    {"STAGEWIRE_SEND_BUDGET", "1,5G"},
        {"STAGEWIRE_SEND_BUDGET", "MiB"},   {"STAGEWIRE_SEND_BUDGET", "1e99"},
        {"STAGEWIRE_CUDA_STAGING", "256"},  {"STAGEWIRE_SPIN", "100"},
        {"STAGEWIRE_FLUSH_TIMEOUT", "nan"}, {"STAGEWIRE_SEND_BUDGET", std::string(400, '9')}};
    for (const auto &setting : cases) {
        Job{.size = 1, .environment = {setting}, .join = false}.run([&](Rank &me) {
            EXPECT_ERROR(me.tryJoin(me.group, 0), SW_ERR_INVALID,
                         setting.first + " is \"" + setting.second + "\"");
        });
    }
}

TEST(Settings, AreReadAsPeopleTypeThem)
{
    for (const char *budget : {"1572864", "1536k", "1.5MiB", " 1.5 mb\r", "1.5M"}) {
        Environment environment = {{"STAGEWIRE_SEND_BUDGET", budget},
                                   {"STAGEWIRE_SINGLE_COPY", "Off\r"},
                                   {"STAGEWIRE_SPIN", ""},
                                   {"STAGEWIRE_FLUSH_TIMEOUT", "0"}};
        Job{.size = 1, .environment = environment}.run([](Rank &me) {
            me.send(1536 * kKiB, 1, 0);
            EXPECT_ERROR(me.wait(me.isend(me.buffer(1), 0), 10), SW_ERR_TIMEOUT,
                         "at most 1572864 bytes");
            uint64_t bytes = 0;
            me.expect(1536 * kKiB, 1, 0);
            EXPECT_OK(sw_group_bytes_received(me.group.get(), 0, SW_PATH_RING, &bytes));
            EXPECT_GE(bytes, 1536 * kKiB);
        });
    }
}

TEST(Groups, OfOneNameFollowEachOtherInOneStoreWhichEndsUpEmpty)
{
    Job{.size = 3, .join = false}.run([](Rank &me) {
        sw_store_t *keepsTheKeys = nullptr;
        ASSERT_OK(sw_file_store_open(me.storeDirectory.c_str(), &keepsTheKeys));
        std::set<uint64_t> ids;
        for (int turn = 0; turn < 20; turn++) {
            me.group = me.join("a/../name");
            ids.insert(sw_group_id(me.group.get()));
            me.send(kSmall, turn, (me.rank + 1) % 3);
            me.expect(kSmall, turn, (me.rank + 2) % 3);
            if (turn % 2)
                me.group.reset(); // so that the engine stops and starts too
        }
        EXPECT_EQ(ids.size(), 20U);
        sw_file_store_close(keepsTheKeys);
        me.meet();
        EXPECT_TRUE(std::filesystem::is_empty(me.storeDirectory));
    });
}

// Joins through the file store, with `edit` applied to each value that this rank publishes.
sw_status_t joinPublishing(Rank &me, const std::function<void(std::string &)> &edit)
{
    struct Editor {
        sw_store_t *files;
        const std::function<void(std::string &)> &edit;
    } editor{nullptr, edit};
    EXPECT_OK(sw_file_store_open(me.storeDirectory.c_str(), &editor.files));
    sw_store_t store{
        &editor,
        [](void *context, const char *key, const void *value, size_t size) {
            auto &self = *static_cast<Editor *>(context);
            std::string bytes(static_cast<const char *>(value), size);
            self.edit(bytes);
            return self.files->set(self.files->context, key, bytes.data(), size);
        },
        [](void *context, const char *key, void *value, size_t capacity, size_t *size) {
            const sw_store_t *files = static_cast<Editor *>(context)->files;
            return files->get(files->context, key, value, capacity, size);
        }};
    sw_group_config_t config{sizeof config, &store,    nullptr, me.rank, me.size,
                             nullptr,       kPatience, nullptr, nullptr};
    sw_group_t *group = nullptr;
    sw_status_t status = sw_group_create(&config, &group);
    sw_file_store_close(editor.files);
    me.group = Group(group, sw_group_destroy);
    return status;
}

TEST(Groups, RefuseAnotherProtocolAndNameBothVersions)
{
    Job{.join = false}.run([](Rank &me) {
        if (me.rank == 1) {
            joinPublishing(me, [](std::string &card) {
                card.replace(8, 10,
                             std::string("c\0\0\0"
                                         "9.9.9\0",
                                         10));
            });
            return;
        }
        EXPECT_ERROR(me.tryJoin(me.group, kPatience), SW_ERR_UNSUPPORTED,
                     "rank 0 runs Stagewire " SW_VERSION
                     ", which cannot talk to the 9.9.9 of rank 1");
    });
}

} // namespace
