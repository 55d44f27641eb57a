def test_another_accelerator_is_one_module(suite, script):
    suite.write("absent.py", "def find(): return None")
    suite.write(
        "other.py",
        """
        from pytest_gpuflaky.gpu.cards import Inventory
        from pytest_gpuflaky.gpu.model import Card

        class Other:
            def inventory(self, environ):
                return Inventory((Card("NPU-1", "Other 910"),), "25.0")

        find = Other
        """,
    )
    code = """
        from pathlib import Path
        from pytest_gpuflaky.gpu import accelerator, environment

        accelerator.MODULES += {}
        print([card.name for card in environment.describe_environment(Path(), dict()).gpus])
    """
    assert script(code.format(["absent", "other"])) == ["Other 910"]
    assert script(code.format(["absent"])) == ["Simulated H100 80GB"]
