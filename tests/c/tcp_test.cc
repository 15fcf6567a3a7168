// Who gets in at a rank's TCP listener, and whom a rank believes when it dials, and what becomes of
// bytes that are damaged on their way.
#include <poll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "collective.h"
#include "job.h"
#include "sockets.h"

extern "C" {
#include "link/tcp/handshake.h"
#include "link/tcp/interface.h"
}

// The library does not export it.
namespace hash {
#define _Static_assert(...) // NOLINT(bugprone-reserved-identifier,cert-dcl*)
#include "base/siphash.c"   // NOLINT(bugprone-suspicious-include)
} // namespace hash

namespace {

template <class T>
std::string bytesOf(const T &value)
{
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

template <class T>
T fromBytes(const std::string &bytes)
{
    T value{};
    EXPECT_GE(bytes.size(), sizeof value);
    std::memcpy(&value, bytes.data(), std::min(bytes.size(), sizeof value));
    return value;
}

std::string noise(size_t size)
{
    std::minstd_rand random(size);
    std::string bytes(size, '\0');
    for (char &byte : bytes)
        byte = static_cast<char>(random() >> 8);
    return bytes;
}

// A connection to this process's listener that has been challenged.
struct Visitor : Socket {
    Visitor()
    {
        connectTo(ownPort());
        challenge = fromBytes<sw_greeting_t>(hear(sizeof challenge));
    }

    sw_greeting_t challenge{};
};

// ---- What a member knows ----

// The start of an sw_card_t, whose header is not C++.
struct Card {
    uint64_t round;
    uint32_t protocol;
    char version[20];
    uint64_t groupId;
    sw_address_t address;
};

// The job's store, held open so that its files stay. `edit` may change what this rank publishes.
class Store {
public:
    explicit Store(Rank &me) : me_(me)
    {
        EXPECT_OK(sw_file_store_open(me.storeDirectory.c_str(), &files_));
    }
    ~Store() { sw_file_store_close(files_); }
    Store(const Store &) = delete;
    Store &operator=(const Store &) = delete;

    const char *set(const char *key, const std::string &value) const
    {
        return files_->set(files_->context, key, value.data(), value.size());
    }

    template <class T>
    T get(const std::string &key) const
    {
        T value{};
        size_t size = 0;
        EXPECT_EQ(files_->get(files_->context, key.c_str(), &value, sizeof value, &size), nullptr);
        EXPECT_GE(size, sizeof value) << key;
        return value;
    }

    sw_address_t addressOf(int rank) const
    {
        return get<Card>("stagewire//" + std::to_string(rank)).address;
    }

    sw_status_t join(size_t structSize = sizeof(sw_group_config_t))
    {
        sw_store_t store{this, publish, fetch};
        sw_group_config_t config{structSize, &store,    nullptr, me_.rank, me_.size,
                                 nullptr,    kPatience, nullptr, nullptr};
        // Exactly as long as it claims to be, so that a sanitizer sees any read beyond that.
        std::vector<uint64_t> words(structSize / sizeof(uint64_t));
        std::memcpy(words.data(), &config, std::min(structSize, sizeof config));
        sw_group_t *made = nullptr;
        sw_status_t status =
            sw_group_create(reinterpret_cast<sw_group_config_t *>(words.data()), &made);
        me_.group = Group(made, sw_group_destroy);
        return status;
    }

    std::function<void(std::string &)> edit = [](std::string &) {};

private:
    static const char *publish(void *context, const char *key, const void *value, size_t size)
    {
        std::string bytes(static_cast<const char *>(value), size);
        static_cast<Store *>(context)->edit(bytes);
        return static_cast<Store *>(context)->set(key, bytes);
    }

    static const char *fetch(void *context, const char *key, void *value, size_t capacity,
                             size_t *size)
    {
        const sw_store_t *files = static_cast<Store *>(context)->files_;
        return files->get(files->context, key, value, capacity, size);
    }

    Rank &me_;
    sw_store_t *files_ = nullptr;
};

sw_greeting_t greetingFrom(uint64_t id, uint32_t protocol = SW_PROTOCOL)
{
    return {"stagewire", SW_FOR_LINK, protocol, id, {1, 2}};
}

constexpr uint64_t kNewcomer = 42, kDialer = 0, kListener = 2;

sw_proof_t prove(const sw_address_t &listener, uint64_t role, const sw_greeting_t &challenge,
                 const sw_greeting_t &answer)
{
    sw_proof_t proof{};
    for (uint64_t &word : proof.words) {
        std::string transcript = bytesOf(role++) + bytesOf(challenge) + bytesOf(answer);
        word = hash::sw_siphash(listener.key, transcript.data(), transcript.size());
    }
    return proof;
}

std::string respond(const sw_address_t &listener, const Visitor &visitor,
                    const sw_greeting_t &answer)
{
    return bytesOf(sw_response_t{answer, prove(listener, kDialer, visitor.challenge, answer)});
}

Job tcpJob(int size = 2, std::set<int> killed = {})
{
    return {.size = size, .link = linkNamed("Tcp"), .killed = std::move(killed), .join = false};
}

void talk(Rank &me, int seed)
{
    for (size_t size : {kSmall, 300 * kKiB}) {
        me.send(size, seed + me.rank, me.peer);
        me.expect(size, seed + me.peer, me.peer);
    }
    EXPECT_OK(me.wait(me.ibarrier()));
    EXPECT_OK(sw_group_check(me.group.get()));
    me.meet();
}

// Each rank has visitors before its first connection, and again after it.
void visitAroundFirstContact(const std::function<void(Rank &, Store &)> &visit)
{
    tcpJob().run([&](Rank &me) {
        Store store(me);
        ASSERT_OK(store.join());
        for (int seed : {10, 20}) {
            visit(me, store);
            me.meet();
            talk(me, seed);
        }
    });
}

// ---- Strangers ----

TEST(Listener, DropsGarbageAndOtherProtocols)
{
    visitAroundFirstContact([](Rank &, Store &) {
        for (const std::string &bytes :
             {noise(sizeof(sw_response_t)), noise(64 * kKiB), std::string(1000, '\0'),
              std::string(1000, '\xff'),
              std::string("GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n"
                          "Connection: keep-alive\r\n\r\n")}) {
            Visitor visitor;
            visitor.say(bytes);
            EXPECT_TRUE(visitor.isDropped()) << bytes.size() << " bytes";
        }
    });
}

TEST(Listener, DropsAWrongProofInTheNameOfAMember)
{
    visitAroundFirstContact([](Rank &me, Store &store) {
        const sw_greeting_t answer = greetingFrom(store.addressOf(me.peer).id);
        for (size_t byte = 0; byte < sizeof(sw_response_t); byte++) {
            Visitor visitor;
            std::string response = respond(store.addressOf(me.rank), visitor, answer);
            response[byte] ^= 1;
            visitor.say(response);
            EXPECT_TRUE(visitor.isDropped()) << "byte " << byte;
        }
        Visitor withAnotherKey;
        withAnotherKey.say(respond(store.addressOf(me.peer), withAnotherKey, answer));
        EXPECT_TRUE(withAnotherKey.isDropped());
    });
}

TEST(Listener, WelcomesAResponseOnlyWhereItWasAskedFor)
{
    uint64_t newcomer = kNewcomer;
    visitAroundFirstContact([&](Rank &me, Store &store) {
        const sw_address_t listener = store.addressOf(me.rank);
        const sw_greeting_t answer = greetingFrom(newcomer++);
        Visitor asked, replaying;
        const std::string response = respond(listener, asked, answer);
        replaying.say(response);
        EXPECT_TRUE(replaying.isDropped());

        for (char byte : response) // it need not come in one piece
            asked.say({byte});
        EXPECT_EQ(asked.hear(sizeof(sw_proof_t)),
                  bytesOf(prove(listener, kListener, asked.challenge, answer)));
        Visitor replayingLater;
        replayingLater.say(response);
        EXPECT_TRUE(replayingLater.isDropped());
    });
}

TEST(Listener, DropsAnotherVersionThatKnowsTheKey)
{
    visitAroundFirstContact([](Rank &me, Store &store) {
        for (uint32_t protocol : {SW_PROTOCOL - 1, SW_PROTOCOL + 1}) {
            Visitor visitor;
            visitor.say(respond(store.addressOf(me.rank), visitor,
                                greetingFrom(store.addressOf(me.peer).id, protocol)));
            EXPECT_TRUE(visitor.isDropped());
        }
    });
}

TEST(Listener, IsNotHeldUpByHalfAHandshake)
{
    std::vector<std::unique_ptr<Visitor>> lingering;
    visitAroundFirstContact([&](Rank &me, Store &store) {
        for (size_t size : {size_t{0}, sizeof(sw_greeting_t), sizeof(sw_response_t) - 1}) {
            Visitor leaving;
            for (Visitor *each : {&leaving, lingering.emplace_back(new Visitor).get()})
                each->say(respond(store.addressOf(me.rank), *each,
                                  greetingFrom(store.addressOf(me.peer).id))
                              .substr(0, size));
            shutdown(leaving.fd, SHUT_WR);
            EXPECT_TRUE(leaving.isDropped());
        }
    });
}

TEST(Listener, DropsASilentCrowdToLetAMemberThrough)
{
    tcpJob().run([](Rank &me) {
        me.group = me.join();
        auto descriptors = [] {
            return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
        };
        const std::array<Socket, 200> crowd;
        const auto before = descriptors();
        for (const Socket &silent : crowd)
            silent.connectTo(ownPort());
        me.meet();
        talk(me, 1);
        EXPECT_LT(descriptors() - before, 100);
        for (size_t i = 0; i < crowd.size() / 2; i++) // the last few are given ten seconds
            EXPECT_EQ(crowd[i].hear(kKiB).size(), sizeof(sw_greeting_t));
        talk(me, 2);
    });
}

// ---- The wire ----

// Passes one connection on to this process's listener, and returns all that went either way. `edit`
// may change what the dialer says.
std::array<std::string, 2> relay(const Socket &entrance,
                                 const std::function<void(std::string &)> &edit = nullptr)
{
    const Socket dialer(accept(entrance.fd, nullptr, nullptr)), listener;
    listener.connectTo(ownPort(entrance.fd));
    const Socket *ends[] = {&dialer, &listener};
    std::array<std::string, 2> heard;
    pollfd events[] = {{dialer.fd, POLLIN, 0}, {listener.fd, POLLIN, 0}};
    while (poll(events, 2, kPatience) > 0) {
        size_t from = events[0].revents ? 0 : 1;
        std::string bytes = ends[from]->hear(64 * kKiB, 0);
        if (bytes.empty())
            break;
        if (edit && from == 0)
            edit(bytes);
        ends[1 - from]->say(bytes);
        heard[from] += bytes;
    }
    return heard;
}

// Joins with `entrance` as the place where others dial this rank.
void joinBehind(const Socket &entrance, Store &store)
{
    ASSERT_TRUE(entrance.listenOn(0));
    store.edit = [&entrance](std::string &value) {
        auto inet = [](uint16_t port) { return bytesOf(sw_inet_t{AF_INET, port, {127, 0, 0, 1}}); };
        if (size_t at = value.find(inet(ownPort(entrance.fd))); at != std::string::npos)
            value.replace(at, sizeof(sw_inet_t), inet(portOf(entrance.fd)));
    };
    ASSERT_OK(store.join());
}

TEST(Wire, NeverCarriesAKey)
{
    tcpJob().run([](Rank &me) {
        const Socket entrance;
        Store store(me);
        ASSERT_NO_FATAL_FAILURE(joinBehind(entrance, store));
        std::array<std::string, 2> heard;
        std::thread relaying([&] { heard = relay(entrance); });
        talk(me, 1);
        me.group.reset();
        relaying.join();

        const auto &[fromDialer, fromListener] = heard;
        EXPECT_GT(fromDialer.size(), 300 * kKiB);
        const auto response = fromBytes<sw_response_t>(fromDialer);
        EXPECT_EQ(bytesOf(response.proof), // so these are the real keys
                  bytesOf(prove(store.addressOf(me.rank), kDialer,
                                fromBytes<sw_greeting_t>(fromListener), response.greeting)));
        for (int rank : {0, 1}) {
            const sw_address_t address = store.addressOf(rank);
            for (uint64_t half : address.key)
                EXPECT_EQ((fromDialer + fromListener).find(bytesOf(half)), std::string::npos);
        }
    });
}

// ---- Damage ----

// Of a transfer of `size` bytes from rank 1 to rank 0, the byte that is `at` this place on the
// wire.
struct Spot {
    const char *name;
    size_t size, at;
};

class Damage : public testing::TestWithParam<Spot> {
protected:
    static constexpr const char *kCause = "rank 1 sent bytes that arrived damaged";

    static void runDamaged(const char *link, const std::function<void(Rank &, size_t)> &transfer)
    {
        Job{.link = linkNamed(link), .join = false}.run([&](Rank &me) {
            const Socket entrance;
            Store store(me);
            ASSERT_NO_FATAL_FAILURE(joinBehind(entrance, store));
            std::atomic<int64_t> ahead = -1;
            std::thread relaying([&] {
                relay(entrance, [&](std::string &bytes) {
                    if (ahead < 0)
                        return;
                    if (ahead < std::ssize(bytes))
                        bytes[static_cast<size_t>(ahead)] ^= 0x40;
                    ahead -= std::ssize(bytes);
                });
            });
            talk(me, 1);
            if (me.rank == 0)
                ahead = static_cast<int64_t>(GetParam().at);
            me.meet();
            transfer(me, GetParam().size);
            me.meet();
            me.group.reset();
            relaying.join();
        });
    }

    // The error of the post, or else the outcome.
    static sw_status_t receive(Rank &me, size_t size)
    {
        sw_request_t *posted = nullptr;
        sw_status_t status = sw_irecv(me.group.get(), &me.buffer(size).tensor, me.peer, 0, &posted);
        return status == SW_OK ? me.wait({posted, sw_request_free}) : status;
    }

    static void failsAReceive(const char *link, bool late)
    {
        runDamaged(link, [late](Rank &me, size_t size) {
            if (me.rank == 1) {
                sw_status_t status = me.wait(me.isend(me.buffer(size, 2), 0));
                EXPECT_TRUE(status == SW_OK || status == SW_ERR_PEER_DIED) << sw_last_error();
                EXPECT_EQ(receive(me, size), SW_ERR_PEER_DIED);
                return;
            }
            EXPECT_TRUE(!late ||
                        eventually([&] { return sw_group_check(me.group.get()) != SW_OK; }));
            for (int attempt = 0; attempt < 2; attempt++)
                EXPECT_ERROR(receive(me, size), SW_ERR_PEER_DIED, kCause);
        });
    }
};

TEST_P(Damage, FailsAReceive)
{
    failsAReceive("Tcp", false);
}

TEST_P(Damage, FailsAReceiveThatIsPostedAfterwards)
{
    failsAReceive("Tcp", true);
}

TEST_P(Damage, FailsACudaReceive)
{
    failsAReceive("CudaTcp", false);
}

TEST_P(Damage, FailsACudaReceiveThatIsPostedAfterwards)
{
    failsAReceive("CudaTcp", true);
}

TEST_P(Damage, FailsACollectiveAndIsNotPassedOn)
{
    runDamaged("Tcp", [](Rank &me, size_t size) {
        std::vector<int32_t> values(size / sizeof(int32_t), me.rank + 1);
        sw_status_t status = run(me, sumOf(values));
        if (me.rank == 0)
            EXPECT_ERROR(status, SW_ERR_PEER_DIED, kCause);
        else if (status == SW_OK)
            EXPECT_EQ(std::ranges::count(values, 3), std::ssize(values));
        else
            EXPECT_EQ(status, SW_ERR_PEER_DIED) << sw_last_error();
    });
}

// With the first, a frame seems 16 KiB longer than all that will come.
INSTANTIATE_TEST_SUITE_P(Tcp, Damage,
                         testing::Values(Spot{"Length", 4 * kKiB, 1}, Spot{"Head", 4 * kKiB, 22},
                                         Spot{"SmallPayload", 4 * kKiB, 2 * kKiB},
                                         Spot{"StartOfALargePayload", 3 * kMiB, 2 * kKiB},
                                         Spot{"EndOfALargePayload", 3 * kMiB, 3 * kMiB - 1}),
                         [](const auto &each) { return each.param.name; });

// ---- Impostors ----

enum class Impostor { kTalksNonsense, kIsAnotherRank, kGuessesTheWelcome, kEchoesTheProof };

void impersonate(const Socket &dialer, Impostor how, uint64_t id)
{
    if (how == Impostor::kTalksNonsense) {
        dialer.say(noise(sizeof(sw_greeting_t)));
    } else if (how == Impostor::kIsAnotherRank) {
        dialer.say(bytesOf(greetingFrom(id + 1)));
    } else {
        dialer.say(bytesOf(greetingFrom(id)));
        auto response = fromBytes<sw_response_t>(dialer.hear(sizeof(sw_response_t)));
        dialer.say(how == Impostor::kEchoesTheProof ? bytesOf(response.proof)
                                                    : noise(sizeof(sw_proof_t)));
    }
    EXPECT_TRUE(dialer.isDropped()) << "it was told more than a handshake";
}

TEST(Dialer, DoesNotTrustWhoeverHasTakenADeadRanksPort)
{
    for (Impostor how : {Impostor::kTalksNonsense, Impostor::kIsAnotherRank,
                         Impostor::kGuessesTheWelcome, Impostor::kEchoesTheProof}) {
        tcpJob(3, {1}).run([how](Rank &me) {
            Store store(me);
            ASSERT_OK(store.join());
            if (me.rank == 1)
                store.set("port", bytesOf(ownPort()));
            me.meet();
            if (me.rank == 1)
                me.die();
            if (me.rank == 2) {
                const Socket usurper;
                ASSERT_TRUE(
                    eventually([&] { return usurper.listenOn(store.get<uint16_t>("port")); }));
                me.send(kSmall, 1, 0);
                impersonate(Socket(accept(usurper.fd, nullptr, nullptr)), how,
                            store.addressOf(1).id);
                me.expect(kSmall, 2, 0);
                return;
            }
            me.expect(kSmall, 1, 2);
            EXPECT_ERROR(me.wait(me.isend(me.buffer(kSmall, 3), 1)), SW_ERR_PEER_DIED,
                         "rank 1 died");
            me.send(kSmall, 2, 2);
        });
    }
}

TEST(SipHash, GivesThePublishedValues)
{
    // From its authors' reference code: the key is the bytes 0 to 15, and a message of n bytes is
    // 0 to n - 1.
    const uint64_t key[] = {0x0706050403020100, 0x0f0e0d0c0b0a0908};
    const uint64_t published[] = {
        0x726fdb47dd0e0e31, 0x74f839c593dc67fd, 0x0d6c8009d9a94f5a, 0x85676696d7fb7e2d,
        0xcf2794e0277187b7, 0x18765564cd99a68d, 0xcbc9466e58fee3ce, 0xab0200f58b01d137,
        0x93f5f5799a932462, 0x9e0082df0ba9e4b0, 0x7a5dbbc594ddb9f3, 0xf4b32f46226bada7,
        0x751e8fbc860ee5fb, 0x14ea5627c0843d90, 0xf723ca908e7af2ee, 0xa129ca6149be45e5};
    std::array<uint8_t, std::size(published)> message{};
    std::iota(message.begin(), message.end(), 0);
    for (size_t size = 0; size < message.size(); size++)
        EXPECT_EQ(hash::sw_siphash(key, message.data(), size), published[size]) << size;
}

TEST(Config, FromBeforeTheRendezvousHostStillWorks)
{
    tcpJob().run([](Rank &me) {
        constexpr size_t kOlder = offsetof(sw_group_config_t, rendezvous_host);
        Store store(me);
        EXPECT_ERROR(store.join(kOlder - sizeof(void *)), SW_ERR_INVALID, "struct_size");
        ASSERT_OK(store.join(me.rank == 0 ? kOlder : sizeof(sw_group_config_t)));
        talk(me, 1);
    });
}

} // namespace
