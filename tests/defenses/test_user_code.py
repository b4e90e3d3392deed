import signal
import sys
from unittest.mock import Mock

import pytest
from submitit.core.job_environment import SignalHandler
from submitit.core.utils import UncompletedJobError

from blackbox_audit import AuditError
from blackbox_audit.defenses.user_code import load_user_function, unload_user_modules
from tests.smoke_audit import run_smoke_audit


@pytest.fixture
def install_submitit_handler():
    def install_handler(timeout_countdown):
        environment = Mock(global_rank=0)
        submission = Mock(function=print, _timeout_min=60, _timeout_countdown=timeout_countdown)
        signal.signal(signal.SIGUSR2, SignalHandler(environment, Mock(), submission).checkpoint_and_try_requeue)
        return environment

    previous_handler = signal.getsignal(signal.SIGUSR2)
    yield install_handler
    signal.signal(signal.SIGUSR2, previous_handler)


def test_preemption_inside_a_defense_requeues_and_exits(install_submitit_handler):
    environment = install_submitit_handler(timeout_countdown=3)
    with pytest.raises(SystemExit):
        run_smoke_audit(lambda images: signal.raise_signal(signal.SIGUSR2))
    environment._requeue.assert_called_once()


def test_preemption_during_import_exits(install_submitit_handler, tmp_path):
    install_submitit_handler(timeout_countdown=3)
    (tmp_path / "slow.py").write_text("import signal; signal.raise_signal(signal.SIGUSR2)")
    with pytest.raises(SystemExit):
        load_user_function(f"{tmp_path}/slow.py:predict", {}, "defense.function")
    unload_user_modules()


def test_submitit_timeout_error_propagates(install_submitit_handler):
    install_submitit_handler(timeout_countdown=-1)
    with pytest.raises(UncompletedJobError):
        run_smoke_audit(lambda images: signal.raise_signal(signal.SIGUSR2))


def test_sys_exit_in_a_defense_is_an_audit_error(install_submitit_handler):
    install_submitit_handler(timeout_countdown=3)
    with pytest.raises(AuditError, match=r"The defense failed .* SystemExit: -1 \(.*test_user_code.py"):
        run_smoke_audit(lambda images: sys.exit(-1))


def test_reset_function_that_imports_a_second_module_instance_is_an_error(tmp_path):
    (tmp_path / "stateful_model.py").write_text("history = []\npredict = history.append")
    (tmp_path / "tools.py").write_text("from stateful_model import history\nreset = history.clear")
    with pytest.raises(AuditError, match=r"defense\.reset: .* imports a second instance"):
        load_user_function(f"{tmp_path}/stateful_model.py:predict", {}, "", f"{tmp_path}/tools.py:reset")
    unload_user_modules()
