#include <gmock/gmock.h>
#include <unistd.h>

#include "src/checkpoint/replica_check.h"
#include "src/checkpoint/restore.h"
#include "src/checkpoint/saver.h"
#include "tests/support/trainer.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

class Checkpoints : public testing::Test {
 protected:
  ~Checkpoints() override {
    folder.reset();
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  // Training goes on while the file is written, which must not reach the file.
  void save_and_step(TestRank& trainer) const {
    const PartStore parts(trainer.job, path);
    Saver saver(trainer.job, trainer.job.is_leader() ? folder.get() : nullptr, parts,
                trainer.replica.device, trainer.stream, options);
    SavedRun run;
    run.state = trainer.state;
    saver.save(trainer.state_dict(), {}, run,
               [] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); });
    trainer.step();
    saver.wait();
  }

  void load(TestRank& trainer) const {
    io::Checkpoint checkpoint;
    if (trainer.job.is_leader()) checkpoint = io::read_checkpoint(path / "latest.h5");
    share_checkpoint(trainer.job, checkpoint);
    restore(trainer.job, checkpoint, trainer.state_dict(), trainer.stream);
  }

  io::Path path = io::Path(testing::TempDir()) / fmt::format("lockstep-checkpoints-{}", getpid());
  SaveOptions options;
  std::unique_ptr<RunFolder> folder = std::make_unique<RunFolder>(path, 1, options.part_bytes);
};

TEST_F(Checkpoints, ResumeToTheSameBitsOnOtherRanksHoweverTheyAreWritten) {
  for (int way = 0; way < 8; ++way) {
    const TrainSettings settings = every_reduction()[way % 2];
    options.takes_snapshot = way / 2 % 2 == 0;
    if (way >= 4) options.part_bytes = 1000;
    TrainState saved;
    std::string digest;
    Vector unbroken;
    on_threads("abc", [&](const ProcessGroup& group) {
      TestRank trainer(group, settings);
      while (trainer.state.step < 2) trainer.step();
      if (group.is_leader()) saved = trainer.state;
      if (group.rank() == 1) digest = replica_digest(trainer.state_dict(), trainer.stream);
      save_and_step(trainer);
      while (trainer.state.step < 6) trainer.step();
      if (group.is_leader()) unbroken = trainer.values_under("model/");
    });
    EXPECT_EQ(io::read_checkpoint(path / "latest.h5").weights_digest(), digest);
    for (const std::string nodes : {"a", "ab"}) {
      on_threads(nodes, [&](const ProcessGroup& group) {
        TestRank trainer(group, settings);
        load(trainer);
        for (trainer.state = saved; trainer.state.step < 6;) trainer.step();
        EXPECT_TRUE(same_bits(trainer.values_under("model/"), unbroken));
      });
    }
  }
}

TEST_F(Checkpoints, CarryTensorsOfSeveralPiecesAndStartNewShardsFromTheMean) {
  TrainSettings settings = settings_for(Codec::kVote, ops::UpdateRule::kSignum);
  settings.model = "dense(1000) dense(outputs)";
  static_assert(kFeatures * 1000 > io::kArrayPiece);
  std::array<Vector, 3> momenta;
  on_threads("aa", [&](const ProcessGroup& group) {
    TestRank trainer(group, settings);
    trainer.step();
    momenta[group.rank()] = trainer.values_under("shards/");
    save_and_step(trainer);
  });
  std::ranges::transform(momenta[0], momenta[1], std::back_inserter(momenta[2]),
                         [](float a, float b) { return a / 2 + b / 2; });
  on_threads("aaa", [&](const ProcessGroup& group) {
    TestRank trainer(group, settings);
    load(trainer);
    EXPECT_TRUE(trainer.values_under("shards/") == momenta[group.rank()]);
  });
}

TEST_F(Checkpoints, AreNotWrittenWhenReplicasDiffer) {
  for (const int odd : {0, 2}) {
    on_threads("aaa", [&](const ProcessGroup& group) {
      TestRank trainer(group, every_reduction().front());
      if (group.rank() == odd) trainer.parameters.values()[5] += 1;
      EXPECT_THAT(message_of([&] { save_and_step(trainer); }, ExitStatus::kFailed),
                  HasSubstr(fmt::format("the weights on rank {} (", odd)));
    });
    EXPECT_FALSE(std::filesystem::exists(path / "latest.h5"));
  }
}

TEST_F(Checkpoints, NameATensorThatIsMissingOrMisshapen) {
  TestRank saved(ProcessGroup(), settings_for(Codec::kFp32, ops::UpdateRule::kSgd));
  save_and_step(saved);
  TestRank adam(ProcessGroup(), settings_for(Codec::kFp32, ops::UpdateRule::kAdam));
  EXPECT_THAT(message_of([&] { load(adam); }), HasSubstr("has no /optimizer/mean/dense_1/weight"));
  TestRank wider(ProcessGroup(), every_reduction().front());
  EXPECT_THAT(message_of([&] { load(wider); }),
              HasSubstr("/model/dense_1/weight has the shape [1100, 4]"));
}

}  // namespace
}  // namespace lockstep::test
