"""One way to drive any network: the two drivers, and calibration, lesions and constraints for both."""
